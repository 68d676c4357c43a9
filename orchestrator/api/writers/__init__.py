"""Writers of predicted masks, one for each `--format`. They depend on neither a model nor a predictor."""
