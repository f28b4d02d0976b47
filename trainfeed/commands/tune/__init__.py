"""`trainfeed tune`: short real trials of a config, and the fastest and the safest version of it."""

ORDERS_VARIABLE = "_TRAINFEED_TRIAL"  # the path of a trial's orders; set only in trials
