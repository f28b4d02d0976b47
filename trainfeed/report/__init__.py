"""What is made of a run's measurements: the findings, the summary, the page and comparisons."""
