"""Describes a job and a cluster to the planner, and holds the plan that it returns."""
