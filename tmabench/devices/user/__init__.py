"""Builds, checks and loads the variants of users' workloads. Importing its modules imports Torch."""
