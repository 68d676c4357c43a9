"""Entry point of `python -m orchestrator.sweep`."""

from orchestrator.commands import run_sweep_command

if __name__ == "__main__":
    run_sweep_command()
