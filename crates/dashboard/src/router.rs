//! Checking each request, and passing it to its page.

use std::sync::Arc;

use axum::Router;
use axum::body::to_bytes;
use axum::extract::{OriginalUri, Request};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, LOCATION, SET_COOKIE};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use onceward_admin::error::{Error, ErrorKind};

use crate::access::{COOKIE_NAME, SignInMethod};
use crate::context::{Context, Page, Redirect, Site};
use crate::guard::{add_security_headers, check_host, is_https, is_same_origin};
use crate::html::assets::find_asset;
use crate::html::layout::{Navigation, render_document};
use crate::pages::problem::{render_error, render_problem, render_sign_in};
use crate::pages::{HOME, Route, find_route};
use crate::query::Query;

const MAX_FORM_BYTES: usize = 1 << 20;

pub(crate) fn make_router(site: Arc<Site>) -> Router {
    Router::new().fallback(async move |request: Request| {
        let (request, body) = request.into_parts();
        let mut response = match to_bytes(body, MAX_FORM_BYTES).await {
            Ok(form) => {
                let site = site.clone();
                // Store operations block, on the disk or on the control socket.
                let respond = move || Exchange { site: &site, request: &request }.respond(&form);
                let result = tokio::task::spawn_blocking(respond).await;
                result.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
            }
            Err(error) => (
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("Cannot read a form of up to 1 MiB: {error}"),
            )
                .into_response(),
        };
        add_security_headers(response.headers_mut());
        response
    })
}

fn redirect_to(url: &str) -> Response {
    (StatusCode::SEE_OTHER, [(LOCATION, url)]).into_response()
}

struct Exchange<'a> {
    site: &'a Site,
    request: &'a Parts,
}

impl Exchange<'_> {
    fn respond(&self, form: &[u8]) -> Response {
        let Self { site, request } = *self;
        if let Err(message) = check_host(request, &site.allowed_hosts) {
            return (StatusCode::MISDIRECTED_REQUEST, message).into_response();
        }
        let is_post = match request.method {
            Method::GET | Method::HEAD => false,
            Method::POST if is_same_origin(request) => true,
            Method::POST => return self.refuse(
                StatusCode::FORBIDDEN,
                "This request did not come from the dashboard's own pages, so nothing was changed.",
            ),
            _ => return StatusCode::METHOD_NOT_ALLOWED.into_response(),
        };
        let name = request.uri.path().trim_prefix('/');
        let query = Query::decode(request.uri.query().unwrap_or_default().as_bytes());
        let context = Context { site, query, form: Query::decode(form) };
        if let Some((content_type, content)) = find_asset(name) {
            // The URL of an asset includes a hash of its content.
            return ([(CONTENT_TYPE, content_type), (CACHE_CONTROL, "max-age=31536000")], content)
                .into_response();
        }
        match (name, find_route(name)) {
            ("", _) => self.redirect_to_home(),
            ("sign-in", _) => self.sign_in(&context, is_post),
            ("sign-out", _) if is_post => {
                site.access.sign_out(&request.headers);
                redirect_to(HOME)
            }
            (_, None) => self.refuse(StatusCode::NOT_FOUND, "The dashboard has no such page."),
            (_, Some(route)) if !site.access.is_authorized(&request.headers) => {
                let page = if route.view.is_some() { route.name } else { HOME };
                self.ask_to_sign_in(&context.query.with("page", page), None)
            }
            (_, Some(route)) => self.run_route(route, context, is_post),
        }
    }

    /// Without a trailing slash, a relative URL must repeat the last segment of the mount path.
    fn redirect_to_home(&self) -> Response {
        let uri =
            self.request.extensions.get::<OriginalUri>().map_or(&self.request.uri, |it| &it.0);
        match uri.path().rsplit('/').next().unwrap_or_default() {
            "" => redirect_to(HOME),
            segment => redirect_to(&format!("./{segment}/{HOME}")),
        }
    }

    fn sign_in(&self, Context { query, form, .. }: &Context<'_>, is_post: bool) -> Response {
        let access = &self.site.access;
        let next_query = query.without(&["page", "token"]);
        let next_url =
            next_query.to_url(query.get("page").and_then(find_route).map_or(HOME, |it| it.name));
        // A reusable token is never accepted in a URL, which would be logged.
        let offered = match access.get_sign_in_method() {
            Some(SignInMethod::Form) if is_post => form.get("token"),
            Some(SignInMethod::Link)
                if self.request.method == Method::GET
                    && !access.is_authorized(&self.request.headers) =>
            {
                query.get("token")
            }
            _ => return redirect_to(&next_url),
        };
        match access.sign_in(offered.unwrap_or_default()) {
            Ok(Some(id)) => {
                // With no `Path`, the cookie applies to the path that the dashboard is mounted under.
                let secure = if is_https(self.request) { "; Secure" } else { "" };
                let cookie = format!("{COOKIE_NAME}={id}; HttpOnly; SameSite=Lax{secure}");
                ([(SET_COOKIE, cookie)], redirect_to(&next_url)).into_response()
            }
            Ok(None) => {
                self.ask_to_sign_in(&query.without(&["token"]), Some("That token is not valid."))
            }
            Err(error) => self.refuse(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        }
    }

    fn ask_to_sign_in(&self, next: &Query, error: Option<&str>) -> Response {
        let page = render_sign_in(self.site.access.get_sign_in_method(), next, error);
        self.send_page(StatusCode::UNAUTHORIZED, &page, None)
    }

    fn run_route(&self, route: &Route, mut context: Context<'_>, is_post: bool) -> Response {
        let notice = context.query.get("notice").and_then(|id| self.site.notices.find_notice(id));
        context.query = context.query.without(&["notice"]);
        let navigation = Some(Navigation { site: self.site, section: route.section, notice });
        let result = match (route.view, route.change) {
            (_, Some(_)) if self.site.is_read_only => {
                let page = render_problem(
                    "Read-only",
                    "This dashboard is read-only, so nothing was changed.",
                );
                return self.send_page(StatusCode::FORBIDDEN, &page, navigation);
            }
            // Ignoring a mistyped or empty filter would widen the change.
            (_, Some(_)) if let Err(error) = context.query.check_parameters(route.parameters) => {
                Err(error)
            }
            (_, Some(change)) if is_post => match change(&context) {
                Ok(Redirect { page, query, notice }) => {
                    return redirect_to(
                        &query.with("notice", self.site.notices.add_notice(notice)).to_url(page),
                    );
                }
                Err(error) => Err(error),
            },
            (Some(view), _) if !is_post => view(&context),
            _ => return StatusCode::METHOD_NOT_ALLOWED.into_response(),
        };
        match result {
            Ok(page) => self.send_page(StatusCode::OK, &page, navigation),
            Err(error) => self.send_page(choose_status(&error), &render_error(&error), navigation),
        }
    }

    fn refuse(&self, status: StatusCode, message: &str) -> Response {
        self.send_page(
            status,
            &render_problem(status.canonical_reason().unwrap_or_default(), message),
            None,
        )
    }

    fn send_page(
        &self,
        status: StatusCode,
        page: &Page,
        navigation: Option<Navigation<'_>>,
    ) -> Response {
        (status, Html(render_document(page, navigation).into_string())).into_response()
    }
}

fn choose_status(error: &Error) -> StatusCode {
    match error.kind {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Refused | ErrorKind::Unconfirmed => StatusCode::CONFLICT,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Failed | ErrorKind::Damaged | ErrorKind::OutcomeUnknown => {
            StatusCode::INTERNAL_SERVER_ERROR
        }
    }
}
