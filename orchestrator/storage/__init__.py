"""Files on a disk or in S3, and the rule for which of them popseg may replace."""
