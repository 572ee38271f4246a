//! Ringspan.
