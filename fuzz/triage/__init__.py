"""From failures to findings: reproducing, shrinking, explaining and deduplicating."""
