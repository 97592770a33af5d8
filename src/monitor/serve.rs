//! The status page, metrics and health over HTTP. Read-only.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::{Error, Result};
use nightload_engine::config::Package;

use super::http::start_server;
use super::metrics::render_metrics;
use super::sample::{Sample, Sampler};
use super::status::State;

/// The lag is sampled this often even without requests, for the chart.
const BACKGROUND_SAMPLE_INTERVAL: Duration = Duration::from_secs(30);
const TEXT: &str = "text/plain; charset=utf-8";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, content type and content of each file of the page.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", JAVASCRIPT, include_str!("page/page.js")),
    ("/charts.js", JAVASCRIPT, include_str!("page/charts.js")),
    ("/dom.js", JAVASCRIPT, include_str!("page/dom.js")),
    ("/format.js", JAVASCRIPT, include_str!("page/format.js")),
    ("/health.js", JAVASCRIPT, include_str!("page/health.js")),
    ("/lineage.js", JAVASCRIPT, include_str!("page/lineage.js")),
    ("/runs.js", JAVASCRIPT, include_str!("page/runs.js")),
    ("/sources.js", JAVASCRIPT, include_str!("page/sources.js")),
    ("/summary.js", JAVASCRIPT, include_str!("page/summary.js")),
    ("/tables.js", JAVASCRIPT, include_str!("page/tables.js")),
];

struct StatusServer {
    address: SocketAddr,
    max_lag: Option<Duration>,
    sampler: Mutex<Sampler>,
}

/// Serves until the process ends, and returns the page's URL. A lag above `max_lag` counts as unhealthy.
pub fn serve(package: Arc<Package>, address: SocketAddr, max_lag: Option<Duration>) -> Result<String> {
    let server = Arc::new(StatusServer { address, max_lag, sampler: Mutex::new(Sampler::new(&package, max_lag)) });
    let sampled_server = server.clone();
    let bound_address = start_server(address, Arc::new(move |request| server.handle_request(request)))
        .map_err(|error| Error::setup(format!("cannot listen on {address}: {error}"), "name another with --listen"))?;
    std::thread::spawn(move || {
        while sleep_unless_cancelled(BACKGROUND_SAMPLE_INTERVAL).is_ok() {
            sampled_server.get_sample();
        }
    });
    let url = format!("http://{bound_address}/");
    log::info!("serving {url}");
    Ok(url)
}

impl StatusServer {
    fn get_sample(&self) -> Sample {
        self.sampler.lock().unwrap_or_else(PoisonError::into_inner).get_sample()
    }

    fn handle_request(&self, request: &Parts) -> Response<String> {
        if !matches!(request.method, Method::GET | Method::HEAD) {
            return build_text_response(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only");
        }
        // A web page elsewhere could otherwise read this one, by pointing its own name at loopback.
        let host = request.headers.get(header::HOST);
        if self.address.ip().is_loopback() && !host.is_none_or(|host| host.to_str().is_ok_and(is_local)) {
            return build_text_response(StatusCode::FORBIDDEN, "on loopback, ask for localhost or an IP address");
        }
        match request.uri.path() {
            "/metrics" => build_rendered_response(prometheus::TEXT_FORMAT, render_metrics(&self.get_sample())),
            "/status.json" => build_rendered_response("application/json", serde_json::to_string(&self.get_sample())),
            "/healthz" | "/health" => self.build_health_response(),
            path => match FILES.iter().find(|(file_path, ..)| *file_path == path) {
                Some((_, content_type, content)) => build_response(StatusCode::OK, content_type, content.to_string()),
                None => build_text_response(StatusCode::NOT_FOUND, "not found"),
            },
        }
    }

    fn build_health_response(&self) -> Response<String> {
        let problem = match self.get_sample().status {
            Some(status) if status.is_healthy(self.max_lag) => return build_text_response(StatusCode::OK, "ok"),
            Some(status) if status.state == State::Ok => "behind",
            Some(status) => status.state.name(),
            None => "unreachable",
        };
        build_text_response(StatusCode::SERVICE_UNAVAILABLE, problem)
    }
}

fn is_local(host: &str) -> bool {
    host.parse::<SocketAddr>().is_ok()
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || host.split(':').next() == Some("localhost")
}

fn build_rendered_response(content_type: &'static str, body: Result<String, impl ToString>) -> Response<String> {
    match body {
        Ok(body) => build_response(StatusCode::OK, content_type, body),
        Err(error) => build_text_response(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

fn build_text_response(status: StatusCode, line: &str) -> Response<String> {
    build_response(status, TEXT, format!("{line}\n"))
}

fn build_response(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:; frame-ancestors 'none'"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
