//! Ctrl-C and SIGTERM make a run save and stop. A second Ctrl-C ends the process at once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use qat::{Event, TrainOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Wraps an observer. The signals are caught from the first step on; before it there is nothing to save.
pub fn stopping<F: FnMut(Event)>(options: &mut TrainOptions, mut observe: F) -> impl FnMut(Event) + use<F> {
    let mut unregistered = Some(Arc::clone(options.stop.insert(Arc::new(AtomicBool::new(false)))));
    move |event| {
        if let Some(stop) = unregistered.take_if(|_| matches!(event, Event::Step(_))) {
            // Schedulers may send SIGTERM more than once, and follow it with SIGKILL anyway.
            _ = flag::register_conditional_default(SIGINT, Arc::clone(&stop));
            [SIGINT, SIGTERM].into_iter().for_each(|signal| _ = flag::register(signal, Arc::clone(&stop)));
        }
        observe(event);
    }
}
