//! Tests of replication through the public interface. Those in `minio` need a server, and are ignored
//! by default.

mod adapters;
mod damage;
mod fencing;
mod fixture;
mod hooked_store;
mod locations;
mod minio;
mod opening;
mod outages;
mod restore;
mod retention;
mod simulation;
mod watermark;
