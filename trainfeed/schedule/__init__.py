"""Which rows are trained when: the plan, the loader that keeps to it, the saves and the ledger."""
