"""What the planner is asked, on which hardware, and how its answers are shown."""
