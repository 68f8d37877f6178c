//! What signals do. Those that ask a run to end make it save first, and a lack of memory or disk is
//! an error.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use qat::{Event, TrainOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::frontend::Shared;

/// Makes the signals stop a run that has these options, and returns the observer to give that run.
///
/// They are caught from the first step on, if the front end lets us. Before it there is nothing to
/// save.
pub fn stopping<R, F: FnMut(Event) -> R>(
    frontend: &Shared,
    options: &mut TrainOptions,
    mut observe: F,
) -> impl FnMut(Event) -> R + use<R, F> {
    let stop = Arc::new(AtomicBool::new(false));
    options.stop = Some(Arc::clone(&stop));
    // Only rank 0 hears of steps. Until the first, a signal ends that rank, and with it the others.
    let mut waits_for_step = frontend.owns_signals();
    if crate::output::is_muted() {
        waits_for_step = false;
        catch(&stop);
    }
    move |event| {
        if waits_for_step && matches!(event, Event::Step(_)) {
            waits_for_step = false;
            catch(&stop);
        }
        observe(event)
    }
}

/// Makes each signal that asks the process to end set this flag instead.
fn catch(stop: &Arc<AtomicBool>) {
    // A second Ctrl-C ends the process at once. Schedulers may send SIGTERM more than once, and
    // SIGKILL follows anyway.
    _ = flag::register_conditional_default(SIGINT, Arc::clone(stop));
    let mut signals = vec![SIGINT, SIGTERM];
    // Under nohup, a hang-up is meant to change nothing.
    #[cfg(unix)]
    signals.extend(
        [libc::SIGHUP, libc::SIGXCPU]
            .into_iter()
            .filter(|&signal| !is_ignored(signal)),
    );
    for signal in signals {
        _ = flag::register(signal, Arc::clone(stop));
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only writes the old
    // one to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes an allocation that fails, and a write past the limit on a file's size, end in an error and
/// the exit code 1.
///
/// Plans are checked against the free memory, but Rust aborts when any other allocation fails.
#[cfg(unix)]
#[allow(unsafe_code)]
pub fn report_exhaustion() {
    const MESSAGE: &[u8] =
        b"error: out of memory; use a smaller batch size or smaller samples, or more memory\n";
    let end_with_error = || {
        if crate::allocator::has_failed() {
            // SAFETY: the pointer and the length are those of a constant.
            unsafe { libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len()) };
            signal_hook::low_level::exit(1);
        }
    };
    // SAFETY: the handler only reads a flag, writes and exits, all of which a signal handler may
    // do.
    _ = unsafe { signal_hook::low_level::register(libc::SIGABRT, end_with_error) };
    // With a handler in place, the write fails instead.
    _ = flag::register(libc::SIGXFSZ, Arc::default());
}

/// Does nothing: this system has no such signals.
#[cfg(not(unix))]
pub fn report_exhaustion() {}
