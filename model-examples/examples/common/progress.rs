//! Progress on stderr, for work that takes more than a moment.

use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::program::tell;

/// Quicker work leaves no lines in a log.
const QUIET_TIME: Duration = Duration::from_secs(2);

/// A bar that disappears when it is dropped. Where stderr is not a terminal, it is a line for each
/// twentieth of the work.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(label: &str, steps: usize) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {elapsed}");
        let bar = ProgressBar::new(steps as u64)
            .with_style(style.expect("the template is valid"))
            .with_message(label.to_owned())
            .with_finish(ProgressFinish::AndClear);
        // The first step may take long, and the clock shows that the program is alive.
        bar.enable_steady_tick(Duration::from_millis(500));
        Self(bar)
    }

    pub fn set_length(&self, steps: u64) {
        self.0.set_length(steps);
    }

    pub fn advance(&self, steps: usize) {
        self.set_position(self.0.position() + steps as u64);
    }

    pub fn set_position(&self, position: u64) {
        let percent = |position| 100 * position / self.0.length().unwrap_or(0).max(1);
        let (before, now) = (percent(self.0.position()), percent(position));
        self.0.set_position(position);
        if now / 5 > before / 5
            && now < 100
            && self.0.elapsed() > QUIET_TIME
            && !std::io::stderr().is_terminal()
        {
            tell(format!("{} {now}%", self.0.message()));
        }
    }
}
