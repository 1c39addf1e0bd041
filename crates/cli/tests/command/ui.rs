//! `ui`, on a store whose service stops and starts.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use onceward_cli::ControlSocket;
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{
    TestStore, deliver_order, make_builder, make_command, make_envelope, run_command,
};

/// Kills the command if the test fails.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

#[test]
fn the_dashboard_follows_its_service_and_releases_a_closed_store() {
    let mut store = TestStore::open_running(|tx| deliver_order(tx, make_envelope("a")));
    let (mut server, mut url) = (Server(store.make_command("ui").spawn().unwrap()), String::new());
    BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut url).unwrap();
    let (port, path) =
        url.trim().strip_prefix("http://127.0.0.1:").unwrap().split_once('/').unwrap();
    let (mount_path, link) = path.split_once('/').unwrap();
    let get_page = |page: &str, cookie: &str| {
        let (mut stream, mut response) =
            (TcpStream::connect(format!("127.0.0.1:{port}")).unwrap(), String::new());
        write!(
            stream,
            "GET /{mount_path}/{page} HTTP/1.0\r\nHost: localhost\r\nCookie: {cookie}\r\n\r\n"
        )
        .unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    };
    assert!(get_page("overview", "").starts_with("HTTP/1.0 401"));
    let sign_in = get_page(link, "");
    let cookie = sign_in.split_once("set-cookie: ").unwrap().1.split(';').next().unwrap();
    assert!(get_page(link, "").starts_with("HTTP/1.0 401"));
    assert!(get_page("overview", cookie).contains("waiting for a pull consumer"));

    store.engine = None;
    let poll = || get_page("overview?poll=on", cookie);
    assert!(poll().contains("The service is not running. Updates continue"));
    // This fails with `InUse` if the poll has opened the store.
    store.engine = Some(make_builder(&store.dir).control_socket().open().unwrap());
    assert!(poll().contains("waiting for a pull consumer"));
    assert!(get_page("script.js", cookie).contains("overview?poll=on"));

    store.engine = None;
    assert!(get_page("overview", cookie).contains("service not running"));
    store.engine = (0..1200).find_map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        make_builder(&store.dir).control_socket().open().ok()
    });
    assert!(get_page("overview", cookie).contains("waiting for a pull consumer"));
    kill_process(Pid::from_child(&server.0), Signal::INT).unwrap();
    assert!(server.0.wait().unwrap().success());
}

#[test]
fn a_mistyped_path_serves_nothing() {
    let root = tempfile::tempdir().unwrap();
    run_command(make_command("ui", &root.path().join("dtaa")), b"").assert_failure(3, "dtaa");
}
