"""Joins the schedule and the monitor to a `transformers.Trainer`."""
