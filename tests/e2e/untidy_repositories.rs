//! Repositories with filters, sparse checkouts and other settings of their own.
