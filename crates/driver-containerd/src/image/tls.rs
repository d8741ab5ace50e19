//! TLS for one registry server.
//!
//! Each client gets its cryptography here. The process's default provider belongs to the program,
//! so it is neither read nor set.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use rustls_platform_verifier::Verifier;

type Chain = Vec<CertificateDer<'static>>;

#[derive(Default)]
pub(super) struct Tls {
    /// Trusted beside the host's own.
    pub authorities: Chain,
    /// With which the client proves who it is.
    pub identity: Option<(Chain, PrivateKeyDer<'static>)>,
    pub skip_verify: bool,
}

/// The certificates in a PEM text. `None` if it is damaged or has none.
pub(super) fn certificates(pem: &[u8]) -> Option<Chain> {
    let found: Chain = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().ok()?;
    Some(found).filter(|found| !found.is_empty())
}

/// The certificates and the last key in a PEM text.
pub(super) fn identity(pem: &[u8]) -> Option<(Chain, PrivateKeyDer<'static>)> {
    Some((certificates(pem)?, PrivateKeyDer::pem_slice_iter(pem).last()?.ok()?))
}

impl Tls {
    pub(super) fn config(self) -> Result<ClientConfig, Error> {
        #[allow(deprecated, reason = "the other provider needs CMake and a long C build")]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier: Arc<dyn ServerCertVerifier> = match self.skip_verify {
            true => Arc::new(AnyCertificate(provider.signature_verification_algorithms)),
            false => Arc::new(Verifier::new_with_extra_roots(self.authorities, provider.clone())?),
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let mut config = match self.identity {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(config)
    }
}

/// Checks nothing, for `skip_verify`. Not even the handshake's signature, since that would
/// refuse an X.509 version 1 certificate.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
