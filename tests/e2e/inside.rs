//! What programs find inside a turn.
