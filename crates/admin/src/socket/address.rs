//! Reaching a socket whose path is longer than a socket address, which holds about 100 bytes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::SocketAddr;
use std::path::Path;

/// Calls `operation` with a path to `name` in `dir` that fits an address.
pub(super) fn with_short_path<T>(
    dir: &Path,
    name: &str,
    operation: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let path = dir.join(name);
    let descriptors = Path::new("/proc/self/fd");
    if SocketAddr::from_pathname(&path).is_ok() {
        operation(&path)
    } else if cfg!(target_os = "linux") && descriptors.is_dir() {
        let dir = File::open(dir)?;
        operation(&descriptors.join(dir.as_raw_fd().to_string()).join(name))
    } else {
        with_symlink_path(dir, name, operation)
    }
}

/// Works on any Unix, but needs a writable temporary directory.
fn with_symlink_path<T>(
    dir: &Path,
    name: &str,
    operation: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let temp_dir = create_private_dir(&std::env::temp_dir())?;
    let link = temp_dir.path().join("store");
    std::os::unix::fs::symlink(std::path::absolute(dir)?, &link)?;
    operation(&link.join(name))
}

/// Creates a directory with mode 0700 in `parent`, which is removed on drop.
pub(super) fn create_private_dir(parent: &Path) -> io::Result<tempfile::TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    tempfile::Builder::new().permissions(private).tempdir_in(parent)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    #[test]
    fn a_symlink_reaches_a_long_path_and_keeps_its_directory() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("d".repeat(200));
        std::fs::create_dir(&dir).unwrap();
        let _listener = with_symlink_path(&dir, "socket", |path| UnixListener::bind(path)).unwrap();
        assert!(dir.join("socket").exists());
        with_symlink_path(&dir, "socket", |path| UnixStream::connect(path)).unwrap();
    }
}
