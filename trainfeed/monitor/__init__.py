"""Where a run's time goes: the measurements, the findings and the report."""
