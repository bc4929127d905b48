"""HTTP dialects: schemas, and translations to and from the internal request and stream."""
