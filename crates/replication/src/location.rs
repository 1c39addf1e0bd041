//! Turning a URL and its options into an object store.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreScheme};
use url::Url;

use crate::Error;

const ENDPOINT_VARIABLES: [&str; 5] = [
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AZURE_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
];

/// Where a replica is.
#[derive(Clone)]
pub(crate) enum Location {
    /// A URL, or the path of a directory.
    Text(String),
    Store(Arc<dyn ObjectStore>),
}

/// An opened [`Location`].
pub(crate) struct Connection {
    pub(crate) store: Arc<dyn ObjectStore>,
    /// The location, for messages. It has no credential.
    pub(crate) name: String,
    /// The path of a replica that is a directory.
    pub(crate) directory: Option<PathBuf>,
}

fn make_error(problem: impl fmt::Display) -> Error {
    Error::InvalidLocation(problem.to_string())
}

impl Location {
    pub(crate) fn connect(&self, options: &[(String, String)]) -> Result<Connection, Error> {
        let reject_options = || match options.first() {
            Some((key, _)) => {
                Err(make_error(format!("option {key:?} applies only to a cloud URL")))
            }
            None => Ok(()),
        };
        let text = match self {
            Self::Text(text) => text,
            Self::Store(store) => {
                reject_options()?;
                let name = store.to_string();
                return Ok(Connection { store: store.clone(), name, directory: None });
            }
        };
        if text.is_empty() {
            return Err(make_error("it is empty"));
        }
        let url = match Url::parse(text) {
            Err(url::ParseError::RelativeUrlWithoutBase) if !text.contains("://") => {
                return reject_options().and_then(|()| connect_to_directory(text.into()));
            }
            result => result.map_err(make_error)?,
        };
        check_no_credentials(&url)?;
        if url.scheme() == "file" {
            let path =
                url.to_file_path().map_err(|()| make_error("a file URL must have no host"))?;
            return reject_options().and_then(|()| connect_to_directory(path));
        }
        // Without a host, a mistyped credential would be in the path.
        if !url.has_host() {
            return Err(make_error("a URL must have the form SCHEME://BUCKET/PREFIX"));
        }
        // Errors quote the URL of the request.
        let variables = ENDPOINT_VARIABLES.iter().filter_map(|name| std::env::var(name).ok());
        let values = options.iter().map(|(_, value)| value.clone()).chain(variables);
        for endpoint in values
            .filter_map(|it| Url::parse(&it).ok())
            .filter(|it| it.scheme().starts_with("http"))
        {
            check_no_credentials(&endpoint)?;
        }
        let (scheme, prefix) = ObjectStoreScheme::parse(&url).map_err(make_error)?;
        let store = connect_to_cloud(scheme, &url, options, prefix)?;
        Ok(Connection { store, name: url.into(), directory: None })
    }
}

fn check_no_credentials(url: &Url) -> Result<(), Error> {
    // Azure's URLs have the container in place of the user.
    let has_user = !url.username().is_empty() && !url.scheme().starts_with("abfs");
    if has_user || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
        return Err(make_error(
            "a URL must have no user, password, query or fragment: pass those as options",
        ));
    }
    Ok(())
}

/// The directory itself is created by the first write.
fn connect_to_directory(path: PathBuf) -> Result<Connection, Error> {
    let absolute =
        std::path::absolute(&path).map_err(|it| make_error(format!("{path:?}: {it}")))?;
    // An object's path cannot have a `..`, so the part that exists is resolved.
    let (root, prefix) = absolute
        .ancestors()
        .find_map(|root| Some((root.canonicalize().ok()?, absolute.strip_prefix(root).ok()?)))
        .ok_or_else(|| make_error(format!("{path:?} cannot be resolved")))?;
    let directory = Some(root.join(prefix));
    let files = LocalFileSystem::new_with_prefix(root).map_err(make_error)?;
    let prefix = Path::parse(prefix.to_string_lossy()).map_err(make_error)?;
    let files = files.with_fsync(true).with_automatic_cleanup(true);
    let name = absolute.display().to_string();
    Ok(Connection { store: Arc::new(PrefixStore::new(files, prefix)), name, directory })
}

/// `object_store` quotes a GCS key that it cannot decode, or that was given in place of its path.
#[cfg(any(feature = "aws", feature = "azure", feature = "gcp"))]
fn make_build_error(error: object_store::Error) -> Error {
    let text = error.to_string();
    match text.split_once("service account file") {
        Some((summary, _)) => make_error(format!(
            "{summary}service account file: \"service_account\" must be the path of a key file, \
             and \"service_account_key\" the JSON in one"
        )),
        None => make_error(text),
    }
}

#[cfg_attr(not(any(feature = "aws", feature = "azure", feature = "gcp")), expect(unused))]
fn connect_to_cloud(
    scheme: ObjectStoreScheme,
    url: &Url,
    options: &[(String, String)],
    prefix: Path,
) -> Result<Arc<dyn ObjectStore>, Error> {
    /// The builders have the same methods, and no trait.
    macro_rules! build_store {
        ($builder:ty) => {{
            // Longer retries are the engine's, which notices sooner that an outage has ended.
            let retry = object_store::RetryConfig { max_retries: 2, ..Default::default() };
            let mut builder = <$builder>::from_env().with_url(url.as_str()).with_retry(retry);
            for (key, value) in options {
                let key = key.to_ascii_lowercase().parse().map_err(make_error)?;
                builder = builder.with_config(key, value);
            }
            return Ok(Arc::new(PrefixStore::new(
                builder.build().map_err(make_build_error)?,
                prefix,
            )));
        }};
    }
    let feature = match scheme {
        #[cfg(feature = "aws")]
        ObjectStoreScheme::AmazonS3 => build_store!(object_store::aws::AmazonS3Builder),
        #[cfg(not(feature = "aws"))]
        ObjectStoreScheme::AmazonS3 => Some("aws"),
        #[cfg(feature = "azure")]
        ObjectStoreScheme::MicrosoftAzure => {
            build_store!(object_store::azure::MicrosoftAzureBuilder)
        }
        #[cfg(not(feature = "azure"))]
        ObjectStoreScheme::MicrosoftAzure => Some("azure"),
        #[cfg(feature = "gcp")]
        ObjectStoreScheme::GoogleCloudStorage => {
            build_store!(object_store::gcp::GoogleCloudStorageBuilder)
        }
        #[cfg(not(feature = "gcp"))]
        ObjectStoreScheme::GoogleCloudStorage => Some("gcp"),
        _ => None::<&str>,
    };
    let url = url.as_str();
    Err(make_error(match feature {
        Some(feature) => {
            format!("{url:?} requires the feature {feature:?} of onceward-replication")
        }
        None => format!(
            "{url:?} is not an s3://, gs://, az:// or file:// URL; for a server that is compatible \
             with S3, use s3://BUCKET/PREFIX and the option \"endpoint\""
        ),
    }))
}
