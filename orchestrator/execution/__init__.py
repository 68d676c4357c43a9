"""Runs jobs and records their failures, the same way in a Ray worker and in this process."""
