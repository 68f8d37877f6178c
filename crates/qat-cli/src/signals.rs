//! Ctrl-C and SIGTERM make a run save and stop. A second Ctrl-C ends the process at once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use qat::{Event, TrainOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Wraps an observer. The signals are caught from the first step on; before it there is nothing to save.
pub fn stopping<F: FnMut(Event)>(options: &mut TrainOptions, mut observe: F) -> impl FnMut(Event) + use<F> {
    let mut uncaught = Some(Arc::clone(options.stop.insert(Arc::new(AtomicBool::new(false)))));
    // Only rank 0 hears of steps. Until the first, a signal ends that, and with it the others.
    uncaught.take_if(|_| crate::output::is_muted()).into_iter().for_each(catch);
    move |event| {
        uncaught.take_if(|_| matches!(event, Event::Step(_))).into_iter().for_each(catch);
        observe(event);
    }
}

fn catch(stop: Arc<AtomicBool>) {
    // Schedulers may send SIGTERM more than once, and follow it with SIGKILL anyway.
    _ = flag::register_conditional_default(SIGINT, Arc::clone(&stop));
    [SIGINT, SIGTERM].into_iter().for_each(|signal| _ = flag::register(signal, Arc::clone(&stop)));
}
