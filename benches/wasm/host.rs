//! The output and the clock, which in WebAssembly come from `.ci/node.mjs`.

#[cfg(target_family = "wasm")]
pub use node::{Instant, print};
#[cfg(not(target_family = "wasm"))]
pub use std::time::Instant;

#[cfg(not(target_family = "wasm"))]
pub fn print(line: &str) {
    println!("{line}");
}

#[cfg(target_family = "wasm")]
mod node {
    use std::time::Duration;

    #[link(wasm_import_module = "host")]
    // SAFETY: the runner defines both, and only reads the module's memory, with a bounds check.
    unsafe extern "C" {
        #[link_name = "print"]
        safe fn print_bytes(start: *const u8, len: usize);
        safe fn milliseconds() -> f64;
    }

    pub fn print(line: &str) {
        print_bytes(line.as_ptr(), line.len());
    }

    pub struct Instant(f64);

    impl Instant {
        pub fn now() -> Self {
            Self(milliseconds())
        }

        pub fn elapsed(&self) -> Duration {
            Duration::from_secs_f64((milliseconds() - self.0) / 1e3)
        }
    }
}
