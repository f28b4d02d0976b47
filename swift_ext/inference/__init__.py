"""Makes `swift infer` and `swift deploy` read video as the model was trained, and `swift export` keep its record.

Read `start` first, which lists the patches. Then read `batch` for a data set, and `server` for requests.
"""
