//! Requests to the Hub, with huggingface_hub's rules for tokens, redirects, retries and time-outs.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::cache::{home, variable};
use crate::{Error, Result};

/// How often a request is tried in a row without progress.
const TRIES: u32 = 5;
/// The wait after the first failure. It doubles with each further one.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The most that is waited when the Hub says how long to.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 10;
/// The seconds of silence after which huggingface_hub gives a request up, unless it is told otherwise.
const USUAL_TIMEOUT: f64 = 10.0;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub(crate) type Response = ureq::http::Response<Body>;

pub(crate) struct Client {
    agent: Agent,
    pub(crate) endpoint: String,
    token: Option<String>,
    /// How long a download may be silent.
    pub(crate) download_timeout: Duration,
    metadata_timeout: Duration,
}

/// Why one try failed.
pub(crate) enum Failure {
    /// Another try may work, perhaps only after the time that the server has asked for.
    Passing {
        cause: String,
        wait: Option<Duration>,
    },
    /// Likewise, and this try has made progress.
    Interrupted {
        cause: String,
    },
    Lasting(Error),
}

impl Failure {
    pub(crate) fn passing(cause: impl ToString) -> Self {
        Self::Passing { cause: cause.to_string(), wait: None }
    }
}

impl Client {
    #[allow(deprecated, reason = "`ring` builds with a C compiler alone, and in seconds")]
    pub(crate) fn new() -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .max_redirects(0)
            .http_status_as_error(false);
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token(),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
        }
    }

    /// The headers of `url`. It follows the Hub's own redirects, as after a model was renamed, but not
    /// the one to the host with the file's contents: that one has the file's metadata.
    pub(crate) fn head(&self, url: &str) -> Result<Response, Failure> {
        self.send(&Method::HEAD, url, 0)
    }

    /// The contents of `url` from byte `start` on, if the server can skip to there.
    pub(crate) fn get(&self, url: &str, start: u64) -> Result<Response, Failure> {
        self.send(&Method::GET, url, start)
    }

    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response, Failure> {
        let lasting = |cause: String| Failure::Lasting(Error::Download { url: url.into(), cause });
        let is_head = method == Method::HEAD;
        let timeout = Some(if is_head { self.metadata_timeout } else { self.download_timeout });
        let mut url = url.to_owned();
        for _ in 0..=MOST_REDIRECTS {
            let mut request = Request::builder().method(method).uri(&url);
            // The token is for the Hub alone.
            if let Some(token) = self.token.as_ref().filter(|_| self.is_on_the_hub(&url)) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|error| lasting(error.to_string()))?;
            let request = self.agent.configure_request(request);
            let request = request.timeout_connect(timeout).timeout_recv_response(timeout).build();
            let response = self.agent.run(request).map_err(Failure::passing)?;

            let status = response.status();
            if matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) {
                let seconds = header(&response, "retry-after").and_then(|text| text.parse().ok());
                let wait = seconds.map(Duration::from_secs);
                return Err(Failure::Passing { cause: format!("the answer is {status}"), wait });
            }
            let location = header(&response, "location").filter(|_| status.is_redirection());
            let Some(location) = location else { return Ok(response) };
            url = match origin(&url) {
                Some(origin) if location.starts_with('/') => origin + location,
                _ => location.into(),
            };
            if is_head && !self.is_on_the_hub(&url) && header(&response, "x-repo-commit").is_some()
            {
                return Ok(response);
            }
        }
        Err(lasting(format!("it redirects more than {MOST_REDIRECTS} times")))
    }

    fn is_on_the_hub(&self, url: &str) -> bool {
        origin(url) == origin(&self.endpoint)
    }
}

/// Calls `attempt` until it works, fails for good, or has failed too often without progress.
pub(crate) fn with_retries<T>(
    url: &str,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut failures = 0;
    loop {
        let (cause, asked) = match attempt() {
            Ok(outcome) => return Ok(outcome),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Passing { cause, wait }) => (cause, wait),
            Err(Failure::Interrupted { cause }) => {
                failures = 0;
                (cause, None)
            }
        };
        let wait = asked.unwrap_or(FIRST_WAIT * 2u32.pow(failures)).min(LONGEST_WAIT);
        failures += 1;
        if failures == TRIES {
            return Err(Error::Download { url: url.into(), cause });
        }
        tracing::warn!("{url}: {cause}; trying again in {wait:.1?}");
        std::thread::sleep(wait);
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `text` as one step of a URL's path.
pub(crate) fn escaped(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// The scheme, the host and the port of `url`.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?))
}

fn token() -> Option<String> {
    let file = variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), PathBuf::from);
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    let token = given.or_else(|| fs::read_to_string(file).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn timeout(name: &str) -> Duration {
    let seconds = variable(name).and_then(|text| text.trim().parse().ok()).unwrap_or(USUAL_TIMEOUT);
    // A day is as good as for ever, and no deadline overflows.
    Duration::from_secs_f64(f64::min(seconds, 86400.0).max(0.001))
}
