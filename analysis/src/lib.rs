//! Traces secrets into profiles, and turns profiles into plans.
