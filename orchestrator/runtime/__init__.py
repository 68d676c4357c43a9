"""What a worker needs to run any job: its device, its workspace and the networks."""
