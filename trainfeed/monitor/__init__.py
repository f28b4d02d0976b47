"""What a run measures: the step clock, resources and stalls."""
