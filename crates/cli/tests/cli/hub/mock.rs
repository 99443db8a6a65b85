//! A Hugging Face Hub on loopback, with one model.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

pub(super) const MODEL: &str = "weavers/tiny-llama";
/// A name that redirects to [`MODEL`].
pub(super) const OLD_NAME: &str = "weavers/old-llama";
/// A branch beside `main`.
pub(super) const BRANCH: &str = "refs/pr/1";
pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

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
    /// Likewise, but only once for each entry, and the connection stays open and silent.
    pub(super) stalls_at: Vec<usize>,
    /// So many of the next requests are answered with 429.
    pub(super) busy_for: usize,
    /// Another host, to which each file is redirected.
    pub(super) contents_at: Option<String>,
    /// Whether any request has had a token.
    pub(super) has_seen_token: bool,
    /// The bytes of files that were sent.
    pub(super) bytes_sent: usize,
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

struct Response {
    bytes: Vec<u8>,
    stalls: bool,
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
    stream.write_all(&response.bytes)?;
    if response.stalls {
        // This returns once the client has gone.
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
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
        ["main", COMMIT, &BRANCH.replace('/', "%2F")].contains(&revision).then_some(file)
    }

    /// The first byte of the range that it asks for.
    fn start(&self) -> Option<usize> {
        self.headers.get("range")?.strip_prefix("bytes=")?.split('-').next()?.parse().ok()
    }
}

impl State {
    fn answer(&mut self, request: &Request) -> Response {
        self.requests += 1;
        self.has_seen_token |= request.headers.contains_key("authorization");
        if self.busy_for > 0 {
            self.busy_for -= 1;
            return head("429 Too Many Requests", 0, "retry-after: 0\r\n");
        }
        let wanted = self.token.map(|token| format!("Bearer {token}"));
        if wanted.is_some() && request.headers.get("authorization") != wanted.as_ref() {
            return head("401 Unauthorized", 0, "x-error-code: GatedRepo\r\n");
        }
        if request.path.contains(OLD_NAME) {
            let location = request.path.replace(OLD_NAME, MODEL);
            return head("307 Temporary Redirect", 0, &format!("location: {location}\r\n"));
        }
        if let Some(folder) =
            request.path.strip_prefix(&format!("/api/models/{MODEL}/tree/{COMMIT}/"))
        {
            let paths = self.files.keys().filter(|path| path.starts_with(folder));
            let entries = paths.map(|path| serde_json::json!({ "type": "file", "path": path }));
            let list = serde_json::Value::from_iter(entries).to_string();
            let mut response = head("200 OK", list.len(), "");
            response.bytes.extend(list.bytes());
            return response;
        }
        let Some(name) = request.file() else {
            let missing = if request.path.contains(MODEL) { "Revision" } else { "Repo" };
            return head("404 Not Found", 0, &format!("x-error-code: {missing}NotFound\r\n"));
        };
        let mut headers = format!("x-repo-commit: {COMMIT}\r\n");
        let Some(file) = self.files.get(name) else {
            return head("404 Not Found", 0, &(headers + "x-error-code: EntryNotFound\r\n"));
        };

        let mut hasher = DefaultHasher::new();
        file.hash(&mut hasher);
        let etag = format!("etag: \"{:040x}\"\r\n", hasher.finish());
        let length = file.len();
        if let Some(host) = &self.contents_at {
            headers += &format!("x-linked-{etag}x-linked-size: {length}\r\n");
            return head("302 Found", 0, &format!("{headers}location: {host}{}\r\n", request.path));
        }
        headers += &etag;
        let start = request.start().unwrap_or(0);
        let mut status = "200 OK";
        if request.start().is_some() {
            status = "206 Partial Content";
            headers += &format!("content-range: bytes {start}-{}/{length}\r\n", length - 1);
        }
        let mut response = head(status, length - start, &headers);
        if request.method == "GET" {
            let stall = self.stalls_at.pop_if(|&mut byte| byte < length);
            let end = stall.or(self.cut_at).unwrap_or(length).clamp(start, length);
            response.stalls = stall.is_some();
            response.bytes.extend(&file[start..end]);
            self.bytes_sent += end - start;
            self.downloads.push(name.into());
        }
        response
    }
}

fn head(status: &str, length: usize, headers: &str) -> Response {
    let text = format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
    );
    Response { bytes: text.into(), stalls: false }
}
