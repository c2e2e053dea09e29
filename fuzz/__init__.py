"""The loop: campaigns, triage, shrinking, reports and the command line. Internal."""
