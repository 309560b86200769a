//! Generates test certificates, as `NAME.crt` and `NAME.key`.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use std::{fs, path::Path};

pub struct CertificateAuthority<'a> {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: &'a Path,
}

impl<'a> CertificateAuthority<'a> {
    pub fn create(directory: &'a Path, name: &str) -> Self {
        let mut params = create_params(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(directory.join(format!("{name}.crt")), issuer.pem()).unwrap();
        Self { issuer, directory }
    }

    pub fn issue(&self, name: &str, common_name: &str, hosts: &[&str]) {
        let key = KeyPair::generate().unwrap();
        let certificate = create_params(common_name, hosts).signed_by(&key, &self.issuer).unwrap();
        fs::write(self.directory.join(format!("{name}.crt")), certificate.pem()).unwrap();
        fs::write(self.directory.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

fn create_params(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts = Vec::from_iter(hosts.iter().map(ToString::to_string));
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
