//! TCP's settings for a peer that may vanish without a word, as in a power cut.

use rustix::net::{getpeername, sockopt};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

const QUIET_BEFORE_PROBES: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// Otherwise the pause doubles, and a connection stays mute for as long again as the partition lasted.
const RESEND_PAUSE_MS_MAX: libc::c_int = 1000;
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// Makes the connection send at once, resume soon after a partition, and fail if its peer's machine has gone.
pub fn keep_lively(socket: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: `socket` keeps the descriptor open for longer than this call.
    let socket = unsafe { BorrowedFd::borrow_raw(socket.as_raw_fd()) };
    sockopt::set_tcp_nodelay(socket, true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, QUIET_BEFORE_PROBES)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_user_timeout(socket, SILENCE_MAX.as_millis() as u32)?;
    let peer = getpeername(socket).ok().flatten().and_then(|it| SocketAddr::try_from(it).ok());
    if peer.is_some_and(|it| it.ip().is_loopback()) {
        // There is no congestion here, and BBR, where it is the default, would pay for a timer between bursts.
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
    let (pause, length) = (std::ptr::from_ref(&RESEND_PAUSE_MS_MAX).cast(), size_of::<libc::c_int>() as _);
    // SAFETY: `pause` points at an int. Linux before 6.15 refuses the option, which only makes recovery slower.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, pause, length) };
    Ok(())
}
