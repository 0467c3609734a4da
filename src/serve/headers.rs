//! The headers that E2B's SDK sends, and that no sandbox may see.

pub const KEY: &str = "x-api-key";
pub const ACCESS_TOKEN: &str = "x-access-token";
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
pub const SANDBOX_ID: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT: &str = "e2b-sandbox-port";
