//! Streams that are long enough to move from frames to pipes of the client's own.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::Shutdown;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, ChildStdout, Stdio};
use std::thread;

use rustix::pipe::{SpliceFlags, fcntl_getpipe_size, splice};
use rustix::process::{Pid, Signal};
use sandboxd_client::{Error, FrameReader, FrameWriter};
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::processes::{Outcome, Stream};
use sandboxd_protocol::stream::{self, Direction, Down, Frame, PIPE_BYTES, REPEATED_BYTES, Up};
use sandboxd_tests::{Finished, Mode, USER, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::support::{Calls, after, contains, failed, has, sbx, spawn_until_ready, text, utf8};

in_every_mode!(
    every_byte_arrives_whatever_is_at_either_end,
    the_log_and_the_counts_are_those_of_frames,
    a_closed_reader_or_a_full_disk_ends_the_command,
    input_shares_no_page_with_the_callers_file,
    other_clients_read_and_write_meanwhile,
);

/// Well past the switch, and all that can be on its way by then.
const LONG: usize = 12 << 20;

/// What is kept at each end of a stream.
const KEPT: usize = 512 << 10;

/// Writes `workspace/data`, in which no line is like another.
fn data(world: &World) -> Vec<u8> {
    world.on_host("seq 2000000 >data");
    std::fs::read(world.workspace.join("data")).unwrap()
}

/// Starts `sbx`, and reads its output until that comes through the daemon's pipe.
fn switched(world: &World, args: &[&str]) -> (Child, ChildStdout) {
    let mut client = world.sbx(args).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = client.stdout.take().unwrap();
    while fcntl_getpipe_size(&output) != Ok(PIPE_BYTES) {
        output.read_exact(&mut [0; 4096]).unwrap();
    }
    (client, output)
}

struct Attached {
    pid: Value,
    reader: FrameReader,
    writer: FrameWriter,
}

impl Attached {
    fn to(world: &World, params: Value) -> Self {
        let mut wire = world.connect();
        let pid = wire.call("attach", params)["pid"].take();
        let (reader, writer) = wire.0.into_frames().unwrap();
        Self { pid, reader, writer }
    }

    fn running(world: &World, command: &str) -> Self {
        Self::to(world, json!({ "run": { "command": command } }))
    }

    fn ask(&mut self, direction: Direction) -> File {
        self.writer.send(Up::AskPipe(direction)).unwrap();
        assert_eq!(self.reader.receive().unwrap(), Down::Pipe(direction));
        self.reader.take_pipe(direction).unwrap().into()
    }

    fn switch(&mut self, direction: Direction) -> File {
        let pipe = self.ask(direction);
        self.writer.send(Up::UsePipe(direction)).unwrap();
        if direction == Direction::Output {
            assert_eq!(self.reader.receive().unwrap(), Down::PipeStart);
        }
        pipe
    }

    /// The output in frames, and the outcome.
    fn finish(&mut self) -> Result<(Vec<u8>, Outcome), Error> {
        let mut output = Vec::new();
        loop {
            match self.reader.receive()? {
                Down::Output(_, bytes) => output.extend(bytes),
                Down::Exit(outcome) => return Ok((output, outcome)),
                _ => {}
            }
        }
    }
}

fn every_byte_arrives_whatever_is_at_either_end(mode: Mode) {
    let world = World::new(mode);
    let data = data(&world);
    world.on_host("sbx create --name box");
    for script in [
        "cat data | sbx run -- cat | cmp - data",
        "cat data | sbx exec box -- cat | cmp - data",
        "sbx run -- cat <data >out; cmp out data",
        "echo first >out; sbx run -- cat <data >>out; cmp out <(echo first; cat data)",
        "(sbx run -- cat <data; echo last) >out; cmp out <(cat data; echo last)",
        "dd bs=999 <data | sbx run -- dd bs=777 status=none | dd bs=555 | cmp - data",
        "sbx run -- sh -c 'cat data; echo a >&2; cat data; echo b >&2' 2>&1 | cmp - <(cat data; echo a; cat data; echo b)",
        "sbx run -- sh -c 'cat data & cat data >&2; wait' 2>out | cmp - data; cmp out data",
        "sbx run -- head -c 5000000 </dev/zero | cmp - <(head -c 5000000 /dev/zero)",
        // The child outlives the command, and holds its output open.
        "sbx exec box -- sh -c 'sleep 600 & cat data' | cmp - data",
        "script -qec 'stty -opost -echo; sbx run -T -- cat data </dev/null' /dev/null | tail -c 9000000 >out
            tail -c 9000000 data | cmp - out",
    ] {
        world.on_host(&format!("set -o pipefail; {script}"));
    }

    // Neither of the caller's pipes blocks.
    let ((input, mut feed), (mut result, output)) = (io::pipe().unwrap(), io::pipe().unwrap());
    rustix::io::ioctl_fionbio(&input, true).and(rustix::io::ioctl_fionbio(&output, true)).unwrap();
    let mut client = world.sbx(&["run", "cat"]).stdin(input).stdout(output).spawn().unwrap();
    let (sent, mut received) = (data.clone(), Vec::new());
    let feeder = thread::spawn(move || feed.write_all(&sent).map(|()| fcntl_getpipe_size(&feed)).unwrap());
    result.read_to_end(&mut received).unwrap();
    assert!(received == data && client.wait().unwrap().success());
    // Both streams did switch.
    assert_eq!([feeder.join().unwrap(), fcntl_getpipe_size(&result)], [Ok(PIPE_BYTES); 2]);
}

fn the_log_and_the_counts_are_those_of_frames(mode: Mode) {
    let world = World::new(mode);
    let (data, mut wire) = (data(&world), world.connect());
    // Small writes fill the slots of a pipe long before its bytes.
    for command in ["cat", "dd bs=333 status=none"] {
        world.on_host(&format!("sbx run -- {command} <data | cmp - data"));
        let listed = wire.call("list_processes", json!({ "all": true }));
        let pid = &listed["processes"].as_array().unwrap().last().unwrap()["pid"];
        let head = wire.call("read_process_output", json!({ "pid": pid }));
        let tail = wire.call("read_process_output", json!({ "pid": pid, "offset": KEPT }));
        assert!(text(&head["data"]).as_bytes() == &data[..KEPT]);
        assert!(text(&tail["data"]).as_bytes() == &data[data.len() - KEPT..]);
        has(&tail, json!({ "dropped_bytes": data.len() - 2 * KEPT, "eof": true }));
        let log: Value = sbx(&world, &["audit", "--json"]).success().parse().unwrap();
        let exit = log["entries"].as_array().unwrap().last().unwrap();
        has(exit, json!({ "pid": pid, "input_bytes": data.len(), "output_bytes": data.len() }));
    }
    let ran: Value = world.on_host("sbx run --json -- cat <data").parse().unwrap();
    assert!(text(&ran["stdout"]).ends_with("\n2000000\n") && ran["truncated"] == true);
}

/// `oflag=direct` puts the pipe in packet mode, in which a read gives one write's worth.
#[test]
fn output_that_is_written_in_packets_arrives_whole() {
    let world = World::new(Mode::User);
    let (data, mut wire) = (data(&world), world.connect());
    let dd = "dd if=data bs=4096 oflag=direct status=none";
    world.on_host(&format!("sbx run -- {dd} count=12 >few; head -c 48K data | cmp - few"));
    world.on_host(&format!("sbx run -- {dd} count=3072 >all; head -c 12M data | cmp - all"));
    let listed = wire.call("list_processes", json!({ "all": true }));
    let pid = &listed["processes"].as_array().unwrap().last().unwrap()["pid"];
    let tail = wire.call("read_process_output", json!({ "pid": pid, "offset": KEPT }));
    assert!(text(&tail["data"]).as_bytes() == &data[LONG - KEPT..LONG]);
}

#[test]
fn hints_come_from_the_end_of_spliced_output() {
    let world = World::new(Mode::User);
    data(&world);
    let script = "cat; echo Illegal seek >&2; touch /usr/new; read -r _ <gate; exit 1";
    world.on_host("mkfifo gate");
    let mut shell = world.command("bash");
    shell.args(["-c", &format!("sbx run -- bash -c '{script}' <data 2>&1")]);
    let mut client = shell.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines().map(Result::unwrap);
    // The command is still running, so no frame has carried its complaints.
    lines.find(|line| line.contains("/usr/new")).unwrap();
    world.on_host("echo >gate");
    let notes = Vec::from_iter(lines).join("\n");
    ["cannot seek", "/usr"].iter().for_each(|words| contains(&notes, words));
    assert_eq!(client.wait().unwrap().code(), Some(1));
}

fn a_closed_reader_or_a_full_disk_ends_the_command(mode: Mode) {
    let world = World::new(mode);
    let (mut client, output) = switched(&world, &["run", "yes"]);
    drop(output);
    assert_eq!(client.wait().unwrap().code(), Some(141));

    let prelude = "mkdir $TOP/disk; mount -t tmpfs -o size=8m tmpfs $TOP/disk; exec >$TOP/disk/out";
    failed(&finish(&mut after(prelude, mode.uid(), &world.sbx(&["run", "yes"]))), 125, &["o space left"]);
}

#[test]
fn output_that_nobody_reads_holds_up_no_signal_and_no_timeout() {
    let world = World::new(Mode::User);
    let (mut client, _unread) = switched(&world, &["run", "yes"]);
    rustix::process::kill_process(Pid::from_child(&client), Signal::TERM).unwrap();
    assert_eq!(client.wait().unwrap().code(), Some(143));

    let timed_out = sandboxd_tests::ahead_of_timer(|seconds| {
        let mut client = world.sbx(&["run", "--timeout", &format!("{}ms", seconds * 1e3), "yes"]);
        let mut client = client.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut output = client.stdout.take().unwrap();
        let is_switched = output.read_exact(&mut vec![0; LONG]).is_ok();
        eventually("the command has gone", || crate::host::named(&world, "yes").is_empty());
        io::copy(&mut output, &mut io::sink()).unwrap();
        Some(client.wait().unwrap().code()).filter(|_| is_switched)
    });
    assert_eq!(timed_out, Some(124));
}

fn input_shares_no_page_with_the_callers_file(mode: Mode) {
    let world = World::new(mode);
    let path = world.write("input", vec![b'a'; LONG + 4096]);
    let mut file = File::options().read(true).write(true).open(path).unwrap();
    world.on_host("mkfifo gate");
    let script = format!("head -c {LONG} >/dev/null; echo ready; read -r _ <gate; cat");
    let mut command = world.sbx(&["run", "--", "bash", "-c", &script]);
    let (mut client, rest) = spawn_until_ready(command.stdin(file.try_clone().unwrap()));
    eventually("sbx has taken all of it", || file.stream_position().unwrap() == LONG as u64 + 4096);
    file.write_all_at(&[b'b'; 4096], LONG as u64).unwrap();
    world.on_host("echo >gate");
    assert_eq!(io::read_to_string(rest).unwrap(), "a".repeat(4096));
    assert!(client.wait().unwrap().success());
}

fn other_clients_read_and_write_meanwhile(mode: Mode) {
    let world = World::new(mode);
    let (mut owner, mut wire) = (Attached::running(&world, "cat"), world.connect());
    let (mut input, mut output) = (owner.switch(Direction::Input), owner.switch(Direction::Output));
    let mut follower = Attached::to(&world, json!({ "pid": owner.pid }));
    let mut expect = |line: &str| {
        let mut bytes = vec![0; line.len()];
        output.read_exact(&mut bytes).unwrap();
        assert_eq!(bytes, line.as_bytes());
    };
    input.write_all(b"one ").unwrap();
    expect("one ");
    assert_eq!(wire.call("read_process_output", json!({ "pid": owner.pid }))["data"], "one ");
    wire.call("write_process_input", json!({ "pid": owner.pid, "data": "two " }));
    expect("two ");
    input.write_all(b"three").unwrap();
    expect("three");
    wire.call("write_process_input", json!({ "pid": owner.pid, "data": "", "eof": true }));
    assert_eq!(owner.reader.receive().unwrap(), Down::PipeEnd(b"one two three".into()));
    assert_eq!(owner.finish().unwrap().1.exit_code, Some(0));
    assert_eq!(follower.finish().unwrap().0, b"one two three");
}

#[test]
fn closing_a_pipe_goes_back_to_frames_and_a_detached_command_runs_on() {
    let world = World::new(Mode::User);
    let mut owner = Attached::running(&world, "cat");
    let (mut input, output) = (owner.switch(Direction::Input), owner.switch(Direction::Output));
    drop(output);
    input.write_all(b"piped ").unwrap();
    drop(input);
    owner.writer.send(Up::Input(b"framed".into())).and(owner.writer.send(Up::EndOfInput)).unwrap();
    assert_eq!(owner.finish().unwrap().0, b"piped framed");

    let (mut wire, sandbox) = world.sandbox(json!({}));
    let command = format!("read -r _; head -c {LONG} /dev/zero; read -r code; exit $code");
    let mut owner = Attached::to(&world, json!({ "run": { "command": command, "sandbox_id": sandbox } }));
    let (mut input, _unread) = (owner.switch(Direction::Input), owner.switch(Direction::Output));
    input.write_all(b"\n").unwrap();
    drop(input);
    owner.writer.send(Up::Detach).unwrap();
    eventually("it has written all", || {
        let read = json!({ "pid": owner.pid, "offset": LONG - REPEATED_BYTES });
        text(&wire.call("read_process_output", read)["data"]).len() == REPEATED_BYTES
    });
    wire.call("write_process_input", json!({ "pid": owner.pid, "data": "7\n" }));
    assert_eq!(wire.wait(&owner.pid)["exit_code"], 7);
}

#[test]
fn two_pipes_that_come_at_once_are_told_apart() {
    let world = World::new(Mode::User);
    let (mut owner, both) = (Attached::running(&world, "cat"), [Direction::Input, Direction::Output]);
    both.into_iter().for_each(|direction| owner.writer.send(Up::AskPipe(direction)).unwrap());
    let waiting = || rustix::io::ioctl_fionread(owner.reader.idle_socket().unwrap()).unwrap() as usize;
    eventually("both frames have come", || waiting() == 2 * (stream::HEADER_BYTES + 1));
    let [mut input, mut output] = both.map(|direction| {
        assert_eq!(owner.reader.receive().unwrap(), Down::Pipe(direction));
        owner.writer.send(Up::UsePipe(direction)).unwrap();
        File::from(owner.reader.take_pipe(direction).unwrap())
    });
    assert_eq!(owner.reader.receive().unwrap(), Down::PipeStart);
    input.write_all(b"x").and(output.read_exact(&mut [0])).unwrap();
}

#[test]
fn pipes_are_few_and_come_back() {
    let world = World::new(Mode::User);
    data(&world);
    let most = world.connect().call("hello", json!({}))["limits"]["client_pipes"].as_u64().unwrap();
    // Says whether a pipe came. The answer to the input is behind it.
    let ask = || {
        let mut client = Attached::running(&world, "cat");
        client.writer.send(Up::AskPipe(Direction::Output)).and(client.writer.send(Up::Input(b"x".into()))).unwrap();
        let mut has_pipe = false;
        loop {
            match client.reader.receive().unwrap() {
                Down::Output(Stream::Stdout, _) => return has_pipe.then_some(client),
                frame => has_pipe |= frame == Down::Pipe(Direction::Output),
            }
        }
    };
    let holders = Vec::from_iter((0..most).map(|_| ask().unwrap()));
    assert!(ask().is_none());
    world.on_host("set -o pipefail; sbx run -- cat <data | cmp - data");
    drop(holders);
    eventually("there is room again", || ask().is_some());
}

#[test]
fn a_client_that_holds_its_pipes_lock_holds_up_no_other() {
    let world = World::new(Mode::User);
    let mut owner = Attached::running(&world, "read -r _; exec cat /dev/zero");
    let output = owner.switch(Direction::Output);
    owner.writer.send(Up::Input(b"\n".into())).unwrap();
    eventually("the pipe has plenty", || rustix::io::ioctl_fionread(&output).unwrap() >= 64 << 10);
    // A splice into a socket has the lock for as long as it waits for room.
    let (socket, mut unread) = UnixStream::pair().unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 4096).unwrap();
    let holder = thread::spawn(move || splice(&output, None, &socket, None, PIPE_BYTES, SpliceFlags::empty()));
    unread.read_exact(&mut [0]).unwrap();
    drop(owner);
    assert_eq!(world.run(&[], "echo served").success(), "served");
    assert!(!holder.is_finished());
    drop(unread);
    eventually("the command has gone", || crate::host::named(&world, "cat").is_empty());
}

#[test]
fn a_pipe_is_for_the_client_that_started_the_command_and_only_once() {
    let world = World::new(Mode::User);
    let (ask, take) = (Up::AskPipe(Direction::Input), Up::UsePipe(Direction::Input));
    let mut wire = world.connect();
    let (pid, run) = (wire.start("echo ready; exec cat"), json!({ "run": { "command": "cat" } }));
    for (params, frames) in [
        (run.clone(), vec![take]),
        (run, vec![ask.clone(), ask.clone()]),
        (json!({ "pid": pid }), vec![ask.clone()]),
        (json!({ "shell": {} }), vec![ask]),
    ] {
        let mut client = Attached::to(&world, params);
        frames.into_iter().for_each(|frame| client.writer.send(frame).unwrap());
        assert!(matches!(client.finish(), Err(Error::Refused(error)) if error.kind == ErrorKind::InvalidParams));
    }
}

/// Passes one connection on as `ssh -L` would, without descriptors and without `hidden` in the first answer.
/// Returns the types of the client's frames.
fn forward(listener: &UnixListener, daemon: &UnixStream, hidden: &str) -> Vec<u8> {
    let client = listener.accept().unwrap().0;
    let (mut up, mut down, mut kinds) = (BufReader::new(&client), BufReader::new(daemon), Vec::new());
    let line = |from: &mut BufReader<&UnixStream>| from.lines().next().unwrap().unwrap() + "\n";
    (&*daemon).write_all(line(&mut up).as_bytes()).unwrap();
    let answer = line(&mut down);
    contains(&answer, hidden);
    (&client).write_all(answer.replace(hidden, "").as_bytes()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok(bytes @ [_, ..]) = down.fill_buf() {
                let count = (&client).write(bytes).unwrap();
                down.consume(count);
            }
        });
        let mut header = [0; stream::HEADER_BYTES];
        while up.read_exact(&mut header).is_ok() {
            let mut payload = vec![0; stream::payload_length(header).unwrap()];
            up.read_exact(&mut payload).unwrap();
            let _ = (&*daemon).write_all(&[&header[..], &payload].concat());
            kinds.push(header[0]);
        }
        let _ = daemon.shutdown(Shutdown::Both);
    });
    kinds
}

#[test]
fn frames_do_for_a_forwarded_socket_and_for_a_daemon_without_pipes() {
    let world = World::new(Mode::User);
    let (data, path) = (data(&world), world.top.join("forwarded.sock"));
    let listener = UnixListener::bind(&path).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).unwrap();
    let [ask, take] = [Up::AskPipe, Up::UsePipe].map(|frame| frame(Direction::Input).into_parts().0);
    for (hidden, asks) in [("", true), (",\"pipes\":true", false)] {
        let (mut command, daemon) =
            (world.sbx(&["--socket", utf8(&path), "run", "cat"]), world.socket_as(USER).unwrap());
        command.stdin(File::open(world.workspace.join("data")).unwrap());
        let (ran, kinds): (Finished, _) = thread::scope(|scope| {
            let kinds = scope.spawn(|| forward(&listener, &daemon, hidden));
            (finish(&mut command), kinds.join().unwrap())
        });
        assert!(ran.code == Some(0) && ran.stdout.as_bytes() == data, "{}", ran.stderr);
        assert_eq!([ask, take].map(|kind| kinds.contains(&kind)), [asks, false]);
    }
}
