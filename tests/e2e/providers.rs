//! The broker, against real clients and providers that stumble.
