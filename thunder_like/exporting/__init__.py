"""One file that holds a traced call and its weights. `docs/export.md` describes the format."""
