//! What the last release promised to scripts and programs.
