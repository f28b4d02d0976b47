"""The frameworks' dataset maps, run so that no row leaves without a note."""
