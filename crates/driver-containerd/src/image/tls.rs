//! TLS for one registry server.
//!
//! The process's default provider belongs to the program. It is used if there is one, and never set.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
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
        let own = || Arc::new(crypto::ring::default_provider());
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(own);
        let verifier: Arc<dyn ServerCertVerifier> = match self.skip_verify {
            true => Arc::new(AnyCertificate),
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
struct AnyCertificate;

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

    /// Also those that the provider could not verify, or a server with such a key would hang up.
    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        use SignatureScheme::*;
        let ecdsa = [ECDSA_NISTP256_SHA256, ECDSA_NISTP384_SHA384, ECDSA_NISTP521_SHA512];
        let pss = [RSA_PSS_SHA256, RSA_PSS_SHA384, RSA_PSS_SHA512];
        let pkcs1 = [RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512];
        [&ecdsa[..], &[ED25519, ED448], &pss, &pkcs1, &[RSA_PKCS1_SHA1, ECDSA_SHA1_Legacy]].concat()
    }
}
