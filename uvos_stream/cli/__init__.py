"""The `uvos` command. Each module imports its heavy dependencies only when it runs."""
