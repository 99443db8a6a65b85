//! A Hugging Face Hub on loopback, with one model.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

pub(super) const MODEL: &str = "weavers/tiny-llama";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub(super) struct Hub {
    pub(super) endpoint: String,
    state: Arc<Mutex<State>>,
}

/// What the Hub has, how it behaves, and what it has seen.
#[derive(Default)]
pub(super) struct State {
    pub(super) files: BTreeMap<String, Vec<u8>>,
    /// The token without which every answer is 401.
    pub(super) token: Option<&'static str>,
    /// The connection ends at this byte of any file, also in a download that resumes.
    pub(super) cut_at: Option<usize>,
    pub(super) requests: usize,
    /// The files of which bytes were sent, once for each time.
    pub(super) downloads: Vec<String>,
}

struct Request {
    method: String,
    path: String,
    /// The names are in lower case.
    headers: BTreeMap<String, String>,
}

impl Hub {
    pub(super) fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        Self { endpoint, state }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let Some(request) = Request::read(&stream) else { return Ok(()) };
    let response = state.lock().unwrap().answer(&request);
    stream.write_all(&response)
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let first = lines.next()?;
        let mut words = first.split(' ').map(String::from);
        let method = words.next()?;
        let path = words.next()?;
        let mut headers = BTreeMap::new();
        for line in lines.take_while(|line| !line.is_empty()) {
            let (name, value) = line.split_once(": ")?;
            headers.insert(name.to_lowercase(), value.into());
        }
        Some(Self { method, path, headers })
    }

    /// The file that it asks for, if it asks the one model.
    fn file(&self) -> Option<&str> {
        let rest = self.path.strip_prefix(&format!("/{MODEL}/resolve/"))?;
        let (revision, file) = rest.split_once('/')?;
        ["main", COMMIT].contains(&revision).then_some(file)
    }

    /// The first byte of the range that it asks for.
    fn start(&self) -> Option<usize> {
        self.headers.get("range")?.strip_prefix("bytes=")?.split('-').next()?.parse().ok()
    }
}

impl State {
    fn answer(&mut self, request: &Request) -> Vec<u8> {
        self.requests += 1;
        let wanted = self.token.map(|token| format!("Bearer {token}"));
        if wanted.is_some() && request.headers.get("authorization") != wanted.as_ref() {
            return head("401 Unauthorized", 0, "x-error-code: GatedRepo\r\n");
        }
        let Some(name) = request.file() else {
            return head("404 Not Found", 0, "x-error-code: RepoNotFound\r\n");
        };
        let mut headers = format!("x-repo-commit: {COMMIT}\r\n");
        let Some(file) = self.files.get(name) else {
            return head("404 Not Found", 0, &(headers + "x-error-code: EntryNotFound\r\n"));
        };

        let mut hasher = DefaultHasher::new();
        file.hash(&mut hasher);
        headers += &format!("etag: \"{:040x}\"\r\n", hasher.finish());
        let length = file.len();
        let start = request.start().unwrap_or(0);
        let mut status = "200 OK";
        if request.start().is_some() {
            status = "206 Partial Content";
            headers += &format!("content-range: bytes {start}-{}/{length}\r\n", length - 1);
        }
        let mut response = head(status, length - start, &headers);
        if request.method == "GET" {
            response.extend(&file[start..self.cut_at.unwrap_or(length).clamp(start, length)]);
            self.downloads.push(name.into());
        }
        response
    }
}

fn head(status: &str, length: usize, headers: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n")
        .into()
}
