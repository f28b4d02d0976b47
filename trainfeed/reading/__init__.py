"""Video as a run reads it: under its settings, through the frame cache, and from inside other libraries."""
