//! The `--show-secrets` flag.

use onceward_admin::request::secrets::SecretPolicy;

#[derive(clap::Args)]
pub(super) struct SecretArgs {
    /// Print signing secrets, webhook URLs, stored HTTP responses and credential headers
    #[arg(long)]
    show_secrets: bool,
}

impl SecretArgs {
    pub(super) fn policy(&self) -> SecretPolicy {
        if self.show_secrets { SecretPolicy::Show } else { SecretPolicy::Redact }
    }
}
