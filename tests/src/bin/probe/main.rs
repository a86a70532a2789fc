//! Tries one action inside a sandbox, and prints `ok` or the name of the error.

#[allow(unsafe_code)]
mod sys;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::socket::ControlMessage::ScmRights;
use nix::sys::socket::{MsgFlags, sendmsg};
use rustix::fs::{Mode, OFlags, ResolveFlags, XattrFlags};
use rustix::mount::{MountFlags, UnmountFlags};

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match act(&args.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => println!("ok"),
        Err(error) => println!("{:?}", nix::Error::from_raw(error.raw_os_error().unwrap_or(0))),
    }
}

fn act(words: &[&str]) -> io::Result<()> {
    match *words {
        ["read", path] => fs::read(path).map(drop),
        ["print", path] => fs::read_to_string(path).map(|text| print!("{text}")),
        ["open", path] => File::open(path).map(drop),
        ["write", path] => fs::write(path, "probe"),
        ["list", path] => fs::read_dir(path).map(drop),
        ["remove", path] => fs::remove_file(path),
        ["rename", from, to] => fs::rename(from, to),
        ["link", from, to] => fs::hard_link(from, to),
        ["execute", path] => Command::new(path).status().map(drop),
        ["connect", path] => UnixStream::connect(path).map(drop),
        ["connect-abstract", name] => UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?).map(drop),
        ["connect-loopback", port] => TcpStream::connect(format!("127.0.0.1:{port}")).map(drop),
        ["call", number, ref args @ ..] => {
            sys::call(argument(number)?, &args.iter().map(|arg| argument(arg)).collect::<io::Result<Vec<_>>>()?)
        }
        ["trace-child"] => {
            let mut child = Command::new("sleep").arg("60").spawn()?;
            let traced = sys::call(libc::SYS_ptrace, &[libc::PTRACE_SEIZE as i64, child.id().into()]);
            child.kill().and(child.wait()).and(traced)
        }
        // Takes memory, says so, and keeps it until the input ends.
        ["hold", mebibytes] => {
            let held = std::hint::black_box(vec![1_u8; (argument(mebibytes)? as usize) << 20]);
            println!("holding");
            io::copy(&mut io::stdin(), &mut io::sink()).map(|_| drop(held))
        }
        // Sends descriptors that nobody receives until the kernel refuses, says why, and waits for the input's end.
        ["park-descriptors"] => {
            let (sender, _receiver) = UnixStream::pair()?;
            let (null, bytes) = (File::open("/dev/null")?, [io::IoSlice::new(b"x")]);
            let fds = [null.as_raw_fd(); 100];
            let send =
                |_| sendmsg::<()>(sender.as_raw_fd(), &bytes, &[ScmRights(&fds)], MsgFlags::MSG_DONTWAIT, None).err();
            (0..100).find_map(send).into_iter().for_each(|refusal| println!("{refusal:?}"));
            io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
        }
        // Uses this much CPU time.
        ["spin", milliseconds] => {
            let goal = argument(milliseconds)?;
            while sys::cpu_milliseconds()? < goal {}
            Ok(())
        }
        ["threads", count] => {
            (0..argument(count)?).try_for_each(|_| std::thread::Builder::new().spawn(std::thread::park).map(drop))
        }
        // Becomes a program to which the kernel seems to lack one system call.
        ["without", number, program, ref args @ ..] => {
            sys::remove_call(argument(number)? as u32)?;
            Err(Command::new(program).args(args).exec())
        }
        // Becomes a program that runs under a seccomp listener, as in some containers. A child holds that open.
        ["listened", program, ref args @ ..] => {
            let listener = sys::listen()?;
            Command::new("tail")
                .args(["-f", "/dev/null", &format!("--pid={}", std::process::id())])
                .stdout(listener)
                .spawn()?;
            Err(Command::new(program).args(args).exec())
        }
        ["listen"] => sys::listen().map(drop),
        // Asks for a set-id mode again and again, while another thread swaps two names.
        ["race-chmod", one, other] => {
            let (from, to) = (argument(one)?, argument(other)?);
            let (cwd, exchange) = (libc::AT_FDCWD.into(), libc::RENAME_EXCHANGE.into());
            std::thread::spawn(
                move || while sys::call(libc::SYS_renameat2, &[cwd, from, cwd, to, exchange]).is_ok() {},
            );
            let mut seen = [0; 2];
            while seen.iter().any(|count| *count < 200) {
                seen[usize::from(sys::call(libc::SYS_fchmodat, &[cwd, from, 0o6755]).is_ok())] += 1;
            }
            Ok(())
        }
        // Prints what the call opened.
        ["openat2", dir, path, flags, mode, resolve] => {
            let (flags, mode) = (OFlags::from_bits_retain(argument(flags)? as u32), Mode::from(argument(mode)? as u32));
            let resolve = ResolveFlags::from_bits_retain(argument(resolve)? as u64);
            // At a `..`, the kernel asks for another try if anything on the machine was mounted or renamed meanwhile.
            let file = loop {
                match rustix::fs::openat2(File::open(dir)?, path, flags, mode, resolve) {
                    Err(rustix::io::Errno::AGAIN) => {}
                    other => break other?,
                }
            };
            println!("{}", fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?.display());
            Ok(())
        }
        // Gives a file `CAP_CHOWN`, in an attribute of revision 1, 2 or 3.
        ["set-capability", path, revision] => {
            let revision = argument(revision)? as u32;
            let value = [revision << 24, 1, 0, 0, 0, 0].map(u32::to_le_bytes).concat();
            let value = &value[..[12, 20, 24][revision as usize - 1]];
            Ok(rustix::fs::setxattr(path, "security.capability", value, XattrFlags::empty())?)
        }
        // Takes every mount that it can out of its namespace, and then acts in `dir`, which it has kept open.
        ["detached", dir, ref action @ ..] => {
            let dir = File::open(dir)?;
            rustix::mount::mount("tmpfs", "/dev/shm", "tmpfs", MountFlags::empty(), None).unwrap();
            std::env::set_current_dir("/dev/shm").unwrap();
            rustix::process::pivot_root(".", ".").unwrap();
            while rustix::mount::unmount(".", UnmountFlags::DETACH).is_ok() {}
            rustix::process::fchdir(dir)?;
            act(action)
        }
        _ => panic!("unknown action {words:?}"),
    }
}

/// A number in decimal, `0x` or `0o`; `fd:PATH` for that file, open; `zeros` for a buffer; else a C string.
fn argument(word: &str) -> io::Result<i64> {
    let in_base = |prefix, radix| i64::from_str_radix(word.strip_prefix(prefix)?, radix).ok();
    if let Some(number) = in_base("0x", 16).or(in_base("0o", 8)).or(word.parse().ok()) {
        return Ok(number);
    }
    Ok(match word.strip_prefix("fd:") {
        Some(path) => File::open(path)?.into_raw_fd().into(),
        None if word == "zeros" => vec![0_u64; 512].leak().as_mut_ptr() as i64,
        None => CString::new(word)?.into_raw() as i64,
    })
}
