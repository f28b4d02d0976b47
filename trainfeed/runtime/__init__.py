"""Provides what every process of a run needs. It knows nothing about video, rows or trainers.

Read `session` first, then `patching` (with `packages`), which changes other libraries, and
`distributed`, which communicates between ranks. `console` and `json_files` write output, with secrets removed by
`redaction`. `machine` measures resources. `batch_transfer`, `heartbeat` and `signals` support loader workers.
`upgrade` reads what older releases stored.
"""
