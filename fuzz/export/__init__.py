"""Cases as files for other programs: golden files and reproducers."""
