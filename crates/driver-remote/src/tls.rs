//! Whom to trust.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use sandbox_driver_api::{Error, Result};

pub(crate) fn config(ca_file: Option<&Path>) -> Result<ClientConfig> {
    #[allow(deprecated, reason = "the other provider needs CMake and a long C build")]
    let own = || Arc::new(rustls::crypto::ring::default_provider());
    let provider = CryptoProvider::get_default().cloned().unwrap_or_else(own);
    let unusable = |error| Error::runtime(format!("cannot set up TLS: {error}"));
    let verifier: Arc<dyn ServerCertVerifier> = match ca_file {
        Some(path) => Arc::new(Listed::read(path, provider.clone()).map_err(|why| {
            Error::invalid(format!("cannot use the certificates in {}: {why}", path.display()))
        })?),
        None => {
            Arc::new(rustls_platform_verifier::Verifier::new(provider.clone()).map_err(unusable)?)
        }
    };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(unusable)?.dangerous().with_custom_certificate_verifier(verifier);
    Ok(builder.with_no_client_auth())
}

/// Trusts the certificates of one file.
#[derive(Debug)]
struct Listed {
    certificates: Vec<CertificateDer<'static>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl Listed {
    fn read(
        path: &Path,
        provider: Arc<CryptoProvider>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let text = std::fs::read_to_string(path)?;
        let certificates =
            CertificateDer::pem_slice_iter(text.trim_start_matches('\u{feff}').as_bytes());
        let certificates: Vec<_> =
            certificates.collect::<Result<_, _>>().map_err(|_| "it is not PEM")?;
        let mut roots = RootCertStore::empty();
        if let (0, _) = roots.add_parsable_certificates(certificates.iter().cloned()) {
            return Err("it has none in PEM".into());
        }
        let chains =
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider).build()?;
        Ok(Self { certificates, chains })
    }
}

impl ServerCertVerifier for Listed {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{Other, UnknownIssuer};
        match self.chains.verify_server_cert(own, chain, name, ocsp, now) {
            // `openssl req -x509` marks a certificate as an authority's, which webpki does not take
            // for a server's. It has checked the dates by then.
            Err(rustls::Error::InvalidCertificate(Other(_) | UnknownIssuer))
                if self.certificates.contains(own) =>
            {
                verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
