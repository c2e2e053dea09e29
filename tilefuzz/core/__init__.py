"""What every part shares: number formats, cases, domains and the signatures of ops. Internal."""
