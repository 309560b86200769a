use crate::runtime::detach;
use rabbitkit_core::{Error, Handle, Phase, driver::SignalClaim};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag::register_conditional_default,
    iterator, low_level,
};
use std::{thread, time::Duration};

/// How long a broker has to stop after a second signal.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// Passes SIGTERM and Ctrl-C to a broker until it is dropped.
pub(crate) struct Signals {
    listener: iterator::Handle,
    _claim: SignalClaim,
}

impl Signals {
    pub fn watch(broker: Handle) -> Result<Self, Error> {
        let both = [SIGTERM, SIGINT];
        let (_claim, mut signals) = SignalClaim::new(
            |flag| {
                both.iter()
                    .try_for_each(|&one| register_conditional_default(one, flag.clone()).map(drop))
            },
            || iterator::Signals::new(both),
        )?;
        let watching = Self { listener: signals.handle(), _claim };
        detach("rabbitkit-signals", move || {
            for (count, signal) in signals.forever().enumerate() {
                if count == 0 {
                    broker.stop();
                    continue;
                }
                broker.stop_now();
                thread::sleep(LAST_CHANCE);
                // Only a hung inline handler can have kept it from stopping, and nothing but the
                // signal's usual effect gets past that.
                if broker.status().phase() != Phase::Stopped {
                    let _ = low_level::emulate_default_handler(signal);
                }
            }
        });
        Ok(watching)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.listener.close();
    }
}
