//! Middleware that delays attempts: the rate limiter and the circuit breaker.

mod breaker;
mod rate_limit;

pub use breaker::CircuitBreaker;
pub use rate_limit::RateLimit;
