//! The dashboard, through HTTP and in a browser. The browser tests need `chromedriver` on `PATH`.

mod browser;
mod changes;
mod fixture;
mod http;
mod pages;
mod security;
mod webdriver;
